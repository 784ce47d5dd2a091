"""Fine-tunes a language model on conversations or on text: LoRA on its attention and experts, or every weight.

python examples/finetune_moe.py --model ibm-granite/granite-3.1-1b-a400m-instruct --data chats.jsonl --output-dir out
"""

from typing import Any

import language
import lora
import torch
import training
from peft import PeftModel, get_peft_model
from trainers import LanguageTrainer
from transformers import AutoConfig, AutoModelForCausalLM, GraniteMoeConfig, Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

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


class MoeTrainer(LanguageTrainer):
    source: str  # the model that the run started from

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if not self.args.should_save:
            return
        if isinstance(self.model, PeftModel):
            lora.also_fit_the_text_class(self.model.get_base_model(), self.folder(output_dir))
        else:
            lora.copy_processor(self.model, self.source, self.folder(output_dir))


def main(argv: list[str] | None = None) -> Trainer:
    parser = training.make_parser(__doc__, length=512)
    language.add_chat_options(parser)
    parser.add_argument("--full", action="store_true", help="train every weight, in place of LoRA")
    parser.add_argument("--lora-rank", type=int, default=8, help="(default: 8)")
    parser.add_argument("--4bit", action="store_true", dest="four_bits", help="pack the frozen weights as they load")
    full = parser.parse_known_args(argv)[0].full
    options, args = training.parse(parser, argv, family="moe", learning_rate=2e-5 if full else 2e-4)
    if options.lora_rank < 1:
        parser.error(f"expected a --lora-rank of at least 1, got {options.lora_rank}")
    if full and options.four_bits:
        parser.error("expected --4bit with LoRA, since packed weights can't be trained; leave out --full or --4bit")
    if lora.saved_config(options.model):
        advice = "merge them with merge_lora.py, or go on with --resume"
        parser.error(f"expected a whole model, but {options.model} holds adapters; {advice}")
    checkpoint = args.resume_from_checkpoint
    saved = lora.saved_config(checkpoint)
    if checkpoint and (saved and saved.r) != (None if full else options.lora_rank):
        earlier = f"--lora-rank {saved.r} and no --full" if saved else "--full"
        parser.error(f"expected the options that made {checkpoint}: {earlier}; pass those, or start a new run")
    texts = language.read(options)

    hub_kernels.enable()
    if options.tiny:
        options.model = training.save_tiny(AutoModelForCausalLM.from_config(TINY), args)
    tokenizer = training.load_tokenizer(options.model, options)
    rows = language.causal_rows(texts, tokenizer, AutoConfig.from_pretrained(options.model), options, args)

    settings: dict[str, Any] = language.chat_settings(options)
    if full:
        # Checkpoints name the experts' weights in a way that from_pretrained converts, and the Trainer does not.
        model = base = lora.expanded(lora.load_model(checkpoint or options.model, torch.float32))
        lora.freeze_other_towers(model)
    else:
        packing = {"quantization_config": hub_kernels.PackedConfig("int4"), "device_map": args.device}
        dtype = torch.bfloat16 if args.bf16 else torch.float32
        base = lora.load_model(options.model, dtype, checkpoint, **(packing if options.four_bits else {}))
        settings |= {"--4bit": options.four_bits, "--model": lora.fingerprint(base)}
        if saved:
            saved.inference_mode, saved.base_model_name_or_path = False, None
        model = get_peft_model(base, saved or lora.new_config(base, options.lora_rank))
    if args.label_smoothing_factor and type(base).__name__ not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        parser.error(f"the Trainer smooths the labels of a {type(base).__name__} unshifted; leave out label smoothing")

    trainer = MoeTrainer(model, args, language.causal_batch, rows, tokenizer)
    trainer.source = options.model
    return training.run(trainer, options, texts, settings)


if __name__ == "__main__":
    main()
