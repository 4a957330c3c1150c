"""Row 5 has no labels. Run: python -m torchblame hugging_face.py [distilbert/distilgpt2]"""

import sys
import tempfile
from typing import Any

import torch
import transformers

from torchblame.huggingface import StepCallback

config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, bos_token_id=0, eos_token_id=0)
models: Any = transformers.AutoModelForCausalLM
model = models.from_pretrained(sys.argv[1]) if sys.argv[1:] else models.from_config(config)

rows: Any = [{"input_ids": ids, "labels": ids.clone()} for ids in torch.randint(1000, (8, 12))]
rows[5]["labels"].fill_(-100)

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=1, use_cpu=True, report_to="none", disable_tqdm=True
    )
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[StepCallback()]).train()
