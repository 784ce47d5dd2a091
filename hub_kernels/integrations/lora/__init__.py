"""The adapters for PEFT's LoRA layers. They never import peft: a program that has such a layer has done so."""
