"""`hub-kernels demo`: a real model on transformers' own code and on our kernels, in turns."""

MODELS = {"moe": "ibm-granite/granite-3.1-1b-a400m-instruct", "mra": "FacebookAI/roberta-base"}
NEW_TOKENS = 48
