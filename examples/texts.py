"""Reads documents and conversations, whichever columns hold them."""

import ast
import json
from functools import partial
from typing import Any

import files
import sources
from files import short
from records import Records
from sources import Row, Rows, Source, Table

CHARACTERS_AT_ONCE = 2**20
_LAYOUTS = (("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output"), ("text",))
_ROLES = {"human": "user", "gpt": "assistant"} | {
    role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")
}
_ADVICE = "name a column of texts or of messages, or a prompt's and an answer's, with --columns"


class Texts(Records):
    """Each record is a "text" that "ends" a document or not. If `is_chat`, it is "messages" and "tools" instead."""

    def __init__(self, source: Source, columns: list[str] | None) -> None:
        self.is_chat = self.is_pairs = False
        if not source.is_table:
            if columns or files.suffix_of(source.name) == ".arff":
                files.stop(source.name, "expected JSON, CSV or Parquet for a file with columns; convert or rename it")
            sources.refuse_misnamed_table(source.name)
            super().__init__(source.name, partial(_plain_text, source.name))
            return
        table = sources.open_table(source)
        columns = [table.need(column, _ADVICE) for column in columns] if columns else _usual_columns(table)
        extras = {
            name: column for name in ("system", "tools") if (column := table.find(name)) and column not in columns
        }
        self.is_pairs = len(columns) > 1 and not _holds_messages(table.first[columns[-1]])
        self.is_chat = len(columns) > 1 or _is_conversation(columns[0], table.first[columns[0]])

        def parse(row: Row) -> Row:
            if not self.is_chat:
                return {"text": text_in(row, columns[0]), "ends": True}
            return _conversation([row.get(column) for column in columns], **{n: row.get(c) for n, c in extras.items()})

        super().__init__(source.name, partial(table.parsed, [*columns, *extras.values()], parse))


def text_in(row: Row, column: str) -> str:
    if not isinstance(text := row.get(column), str):
        raise ValueError(f'expected a JSON object or a row with a string as "{column}", got {short(row)}')
    return text


def _plain_text(name: str) -> Rows:
    for piece in files.pieces(name, CHARACTERS_AT_ONCE):
        yield name, {"text": piece, "ends": False}
    yield name, {"text": "", "ends": True}


def _usual_columns(table: Table) -> list[str]:
    found = [list(filter(None, map(table.find, layout))) for layout in _LAYOUTS if all(map(table.find, layout))]
    for columns in found:
        if columns[0] == table.find("instruction") and (context := table.find("input")):
            columns.insert(1, context)
    if len(found) > 1:
        choices = " or ".join(f"--columns {' '.join(columns)}" for columns in found)
        table.lacks("one thing to train on", f"choose with {choices}")
    return found[0] if found else table.lacks('"text", "messages", or "prompt" and "completion"', _ADVICE)


def _is_conversation(column: str, first: Any) -> bool:
    return column.lower() in ("messages", "conversations") or _holds_messages(first)


def _holds_messages(value: Any) -> bool:
    starts = tuple(f"[{{{quote}{key}{quote}:" for key in ("role", "content", "from") for quote in "'\"")
    return isinstance(value, list) or (isinstance(value, str) and value.startswith(starts))


def _conversation(cells: list[Any], system: Any = None, tools: Any = None) -> Row:
    *before, last = cells
    if not before:
        messages = _messages(last)
    else:
        if len(before) == 1 and _holds_messages(before[0]):
            prompt = [message | {"weight": 0} for message in _messages(before[0])]
        else:
            parts = [_content(before[0]), *(_content(cell or "") for cell in before[1:])]
            prompt = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
        answer = _messages(last) if _holds_messages(last) else [{"role": "assistant", "content": _content(last)}]
        messages = prompt + answer
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _content(system)})
    if not any(map(is_answer, messages[1:])):
        roles = [message["role"] for message in messages]
        raise ValueError(f'expected an "assistant" turn to learn after a prompt, got {short(roles)}; remove the row')
    return {"messages": messages, "tools": _list(tools, "tools") if tools else None}


def is_answer(message: Row) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _messages(value: Any) -> list[Row]:
    messages = []
    for given in _list(value, "messages") or [None]:
        message = {key: part for key, part in given.items() if part is not None} if isinstance(given, dict) else {}
        role = str(message.pop("role", message.pop("from", None))).strip().lower()
        content = message.pop("content", message.pop("value", "" if "tool_calls" in message else None))
        if role not in _ROLES or content is None:
            roles = "system, user, assistant or tool"
            raise ValueError(f'expected a message with a "content" and a "role" of {roles}, got {short(given)}')
        messages.append({"role": _ROLES[role], "content": _content(content), **dict(sorted(message.items()))})
    return messages


def _content(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(_content(part.get("text")) for part in value)
    if type(value) not in (str, int):
        raise ValueError(f"expected a text for each prompt and answer, got {short(value)}; mend or remove the row")
    return str(value)


def _list(value: Any, what: str) -> list[Any]:
    """A cell of a CSV file holds a list as JSON, or as pandas writes it."""
    if isinstance(value, str):
        try:
            value = ast.literal_eval(value) if value.startswith("[{'") else json.loads(value)
        except (ValueError, SyntaxError, RecursionError):
            raise ValueError(f"expected the {what} as a list in JSON, got {short(value)}") from None
    if not isinstance(value, list):
        raise ValueError(f"expected a list of {what}, got {short(value)}")
    return value
