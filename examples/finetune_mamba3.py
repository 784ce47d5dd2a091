"""Fine-tunes a Mamba-3 language model.

python examples/finetune_mamba3.py --model state-spaces/mamba3-mimo-187m --tokenizer meta-llama/Llama-3.1-8B \\
    --data book.txt --output-dir out
"""

import readers
import torch
import training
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


def main(argv: list[str] | None = None) -> Trainer:
    parser = training.make_parser(__doc__, length=1024)
    options, args = training.parse(parser, argv, family="mamba3", per_device_train_batch_size=4)
    documents = readers.read_documents(options.data)

    if options.tiny:
        options.model = training.save_tiny(Mamba3ForCausalLM(TINY), args)
    tokenizer = training.load_tokenizer(options)
    rows = [{"input_ids": ids, "labels": ids} for ids in readers.token_blocks(documents, tokenizer, options.length)]

    model = Mamba3ForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    return training.run(Trainer(model, args, torch.utils.data.default_collate, rows, processing_class=tokenizer))


if __name__ == "__main__":
    main()
