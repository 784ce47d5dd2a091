"""Fine-tunes a Mamba-3 language model, or trains a new one from a config.

python examples/finetune_mamba3.py --model state-spaces/mamba3-mimo-187m --tokenizer meta-llama/Llama-3.1-8B \\
    --data book.txt --output-dir out
python examples/finetune_mamba3.py --config config.json --tokenizer openai-community/gpt2 --data book.txt
"""

import sys
from typing import Any

import language
import torch
import training
from trainers import LanguageTrainer
from transformers import Trainer

from hub_kernels.models import Mamba3Config, Mamba3ForCausalLM

TINY = Mamba3Config(
    vocab_size=training.TINY_VOCABULARY,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    state_size=32,
    head_dim=32,
    is_mimo=True,
    mimo_rank=2,
)


def new_config(source: str, tokenizer: Any) -> Mamba3Config:
    """If the config has no `vocab_size`, it gets the tokenizer's."""
    try:
        fields, _ = Mamba3Config.get_config_dict(source)
        if not fields or fields.get("model_type", "mamba3") != "mamba3":
            raise ValueError(f"its model_type is {fields.get('model_type')}")
        config: Mamba3Config = Mamba3Config.from_dict({"vocab_size": len(tokenizer)} | fields)
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"expected a Mamba-3 config in {source}; give a JSON file, a folder or a Hub id as --config.\n{error}")
    if config.vocab_size < len(tokenizer):
        sys.exit(
            f"expected a vocab_size of at least {len(tokenizer)} in {source}, got {config.vocab_size}; leave it out"
        )
    return config


def main(argv: list[str] | None = None) -> Trainer:
    parser = training.make_parser(__doc__, length=1024)
    language.add_chat_options(parser)
    parser.add_argument("--config", help="in place of --model, to start from random weights: a file, folder or Hub id")
    rate = 6e-4 if parser.parse_known_args(argv)[0].config else 5e-5
    options, args = training.parse(parser, argv, family="mamba3", per_device_train_batch_size=4, learning_rate=rate)
    if options.config and (options.model or options.tiny or not options.tokenizer):
        parser.error("expected --config with --tokenizer, and without --model or --tiny")
    texts = language.read(options)

    if options.tiny:
        options.model = training.save_tiny(Mamba3ForCausalLM(TINY), args)
    tokenizer = training.load_tokenizer(options.config or options.model, options)
    if source := args.resume_from_checkpoint or options.model:
        model = Mamba3ForCausalLM.from_pretrained(source, dtype=torch.float32)
    else:
        model = Mamba3ForCausalLM(new_config(options.config, tokenizer)).float()
    rows = language.causal_rows(texts, tokenizer, model.config, options, args)
    trainer = LanguageTrainer(model, args, language.causal_batch, rows, tokenizer)
    return training.run(trainer, options, texts, language.chat_settings(options))


if __name__ == "__main__":
    main()
