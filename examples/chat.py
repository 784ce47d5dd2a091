"""Turns conversations into packed rows of tokens, of which only the assistant's have labels."""

import bisect
from collections.abc import Iterator
from itertools import islice
from os.path import commonprefix
from typing import Any

from files import stop
from jinja2 import TemplateError
from sources import Row, Rows
from texts import is_answer

IGNORED = -100
_PACKED_AT_ONCE = 1000

Rendered = tuple[str, list[range]]  # a text, and the characters of its answers


def packed_rows(
    records: Rows, tokenizer: Any, length: int, template: bool, truncate: bool, pack: bool
) -> Iterator[Row]:
    """Rows of at most `length` tokens. The positions of each conversation start at 0, which keeps them apart."""
    sequences = _sequences(records, tokenizer, length, template, truncate)
    while some := list(islice(sequences, _PACKED_AT_ONCE if pack else 1)):
        rows: list[Row] = []  # from the shortest to the longest
        for sequence in sorted(some, key=_size, reverse=True):
            if fitting := bisect.bisect_right(rows, length - _size(sequence), key=_size):
                sequence = {name: values + sequence[name] for name, values in rows.pop(fitting - 1).items()}
            bisect.insort(rows, sequence, key=_size)
        yield from rows


def _size(row: Row) -> int:
    return len(row["input_ids"])


def _sequences(records: Rows, tokenizer: Any, length: int, template: bool, truncate: bool) -> Iterator[Row]:
    longest, place_of_longest, too_long = length, "", 0
    closers = (*(token for token in tokenizer.get_added_vocab() if token.strip()), tokenizer.eos_token or "")
    in_parts = template and _needs_parts(tokenizer)
    for place, record in records:
        if in_parts:
            record["messages"] = [one | {"content": _parts(one["content"])} for one in record["messages"]]
        try:
            texts = _with_template(record, tokenizer, closers) if template else [_without_template(record, tokenizer)]
        except (TemplateError, TypeError, ValueError) as error:
            stop(place, f"expected a conversation that the chat template takes ({error}); mend or remove the row")
        for text, answers in texts:
            tokens = tokenizer(text, add_special_tokens=not template, return_offsets_mapping=True, verbose=False)
            ids, learnt = tokens["input_ids"], bytearray(len(text) + 1)
            for answer in answers:
                learnt[answer.start : answer.stop] = b"\1" * len(answer)
            spans = zip(ids, tokens["offset_mapping"], strict=True)
            labels = [IGNORED, *(one if any(learnt[start:end]) else IGNORED for one, (start, end) in spans)]
            del labels[1]  # Nothing comes before the first token, or else another conversation does.
            if len(ids) > length and not truncate:
                too_long += 1
                longest, place_of_longest = max((longest, place_of_longest), (len(ids), place))
            elif set(labels[:length]) != {IGNORED}:
                positions = list(range(min(len(ids), length)))
                yield {"input_ids": ids[:length], "labels": labels[:length], "position_ids": positions}
    if too_long:
        stop(
            place_of_longest,
            f"expected at most {length} tokens in a conversation, got {longest}. This is the longest of {too_long} "
            f"that are too long; pass --length {longest}, or --truncate to leave out their ends",
        )


def _needs_parts(tokenizer: Any) -> bool:
    """The templates of some multimodal models leave out a content that is a string, without an error."""

    def keeps(content: Any) -> bool:
        try:
            return "a probe" in tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
        except (TemplateError, TypeError):
            return False

    return not keeps("a probe") and keeps(_parts("a probe"))


def _parts(text: str) -> list[Row]:
    return [{"type": "text", "text": text}]


def _with_template(record: Row, tokenizer: Any, closers: tuple[str, ...]) -> list[Rendered]:
    """An answer is what the template adds to its prompt for generation, so the template needs no marks of its own.

    Some templates rewrite earlier turns, for instance to drop their reasoning. Such a conversation gives several
    texts, so that each answer is learnt after the prompt that it would be generated from.
    """

    def render(messages: list[Row], **options: Any) -> str:
        return str(tokenizer.apply_chat_template(messages, tools=record["tools"] or None, tokenize=False, **options))

    texts: list[Rendered] = []
    for turn, message in enumerate(record["messages"]):
        if not turn or not is_answer(message):
            continue
        before = record["messages"][:turn]
        text = render([*before, message]).rstrip()
        if message.get("tool_calls") and text == render([*before, message | {"tool_calls": []}]).rstrip():
            raise ValueError('it leaves out "tool_calls", so write them into the content')
        if not text.endswith(closers):  # The model must learn to stop.
            text += tokenizer.eos_token
        start = len(commonprefix([render(before, add_generation_prompt=True), text]))  # noqa: RUF071
        earlier = texts.pop()[1] if texts and text.startswith(texts[-1][0]) else []
        texts.append((text, [*earlier, range(start, len(text))]))
    return texts


def _without_template(record: Row, tokenizer: Any) -> Rendered:
    *before, answer = (message["content"] for message in record["messages"])
    prompt = "\n\n".join(before)
    text = prompt + answer.removesuffix(end := tokenizer.eos_token or "") + end
    return text, [range(len(prompt), len(text))]
