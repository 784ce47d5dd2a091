"""Fine-tunes an MRA model on long texts, as a masked language model. A RoBERTa model is first made into one.

python examples/finetune_mra.py --model uw-madison/mra-base-4096-8-d3 --data book.txt --output-dir out
python examples/finetune_mra.py --model FacebookAI/roberta-base --data book.txt --output-dir out
"""

from typing import Any

import readers
import torch
import training
from transformers import DataCollatorForLanguageModeling, MraConfig, MraForMaskedLM, RobertaForMaskedLM, Trainer

import hub_kernels
from hub_kernels.integrations.mra import mra_from_roberta

TINY = MraConfig(
    vocab_size=training.TINY_VOCABULARY,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    max_position_embeddings=4096,
)


def main(argv: list[str] | None = None) -> Trainer:
    parser = training.make_parser(__doc__, length=4096)
    options, args = training.parse(parser, argv, family="mra", per_device_train_batch_size=2)
    documents = readers.read_documents(options.data)

    hub_kernels.enable()
    if options.tiny:
        options.model = training.save_tiny(MraForMaskedLM(TINY), args)
    tokenizer = training.load_tokenizer(options)
    source = args.resume_from_checkpoint or options.model
    config, _ = MraConfig.get_config_dict(source)
    if (kind := config.get("model_type")) not in ("mra", "roberta"):
        parser.error(f"expected an MRA model, got a {kind}; give an MRA or RoBERTa model as --model")
    if kind == "mra" and options.length > (most := config["max_position_embeddings"]):
        parser.error(f"expected a --length of at most the model's {most} positions, got {options.length}")

    start, end = torch.tensor([[tokenizer.cls_token_id], [tokenizer.sep_token_id]])
    blocks = readers.token_blocks(documents, tokenizer, options.length - 2)
    rows = [{"input_ids": torch.cat([start, ids, end])} for ids in blocks]

    model: Any
    if kind == "mra":
        model = MraForMaskedLM.from_pretrained(source, dtype=torch.float32)
    else:
        roberta = RobertaForMaskedLM.from_pretrained(source, dtype=torch.float32)
        model = mra_from_roberta(roberta, max_position_embeddings=options.length)
    masker = DataCollatorForLanguageModeling(tokenizer)
    return training.run(Trainer(model, args, masker, rows, processing_class=tokenizer))


if __name__ == "__main__":
    main()
