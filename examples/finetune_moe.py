"""Fine-tunes a mixture-of-experts language model: LoRA on its experts, or every weight.

python examples/finetune_moe.py --model ibm-granite/granite-3.1-1b-a400m-instruct --data book.txt --output-dir out
"""

from pathlib import Path
from typing import Any

import readers
import torch
import training
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GraniteMoeConfig, Trainer

import hub_kernels

TINY = GraniteMoeConfig(
    vocab_size=training.TINY_VOCABULARY,
    hidden_size=64,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_local_experts=8,
    num_experts_per_tok=2,
)


def lora_on_experts(rank: int) -> LoraConfig:
    weights = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]  # a model has one of the first two
    return LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=[], target_parameters=weights)


def saved_rank(folder: str) -> int | None:
    """The rank of the adapters in a folder, if it holds any."""
    return LoraConfig.from_pretrained(folder).r if Path(folder, "adapter_config.json").is_file() else None


def main(argv: list[str] | None = None) -> Trainer:
    parser = training.make_parser(__doc__, length=512)
    parser.add_argument("--full", action="store_true", help="train every weight, in place of LoRA")
    parser.add_argument("--lora-rank", type=int, default=8, help="(default: 8)")
    full = parser.parse_known_args(argv)[0].full
    options, args = training.parse(parser, argv, family="moe", learning_rate=2e-5 if full else 2e-4)
    if options.lora_rank < 1:
        parser.error(f"expected a --lora-rank of at least 1, got {options.lora_rank}")
    if options.model and saved_rank(options.model):
        parser.error(f"expected a whole model, but {options.model} holds adapters; merge them, or go on with --resume")
    if (checkpoint := args.resume_from_checkpoint) and saved_rank(checkpoint) != (None if full else options.lora_rank):
        earlier = f"--lora-rank {rank} and no --full" if (rank := saved_rank(checkpoint)) else "--full"
        parser.error(f"expected the options that made {checkpoint}: {earlier}; pass those, or start a new run")
    documents = readers.read_documents(options.data)

    hub_kernels.enable()
    if options.tiny:
        options.model = training.save_tiny(AutoModelForCausalLM.from_config(TINY), args)
    tokenizer = training.load_tokenizer(options)
    rows = [{"input_ids": ids, "labels": ids} for ids in readers.token_blocks(documents, tokenizer, options.length)]

    if full:
        # Checkpoints name the experts' weights in a way that from_pretrained converts, and the Trainer does not.
        source = args.resume_from_checkpoint or options.model
        model: Any = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    else:
        dtype = torch.bfloat16 if args.bf16 else torch.float32
        frozen = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        model = get_peft_model(frozen, lora_on_experts(options.lora_rank))

    return training.run(Trainer(model, args, torch.utils.data.default_collate, rows, processing_class=tokenizer))


if __name__ == "__main__":
    main()
