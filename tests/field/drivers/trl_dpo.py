"""Teaches LoRA adapters to prefer one continuation to another with trl's DPOTrainer."""

from common import run
from common.language import TRAINER_OPTIONS, sentence, small_llama, train_and_show, word_tokenizer
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer


def preference():
    words = sentence(40, 64).split()
    return {
        "prompt": " ".join(words[:16]),
        "chosen": " " + " ".join(words[16:]),
        "rejected": " " + sentence(24, 48),
    }


def main():
    model = small_llama()
    trainer = DPOTrainer(
        model=model,
        args=DPOConfig(**TRAINER_OPTIONS, max_steps=20, per_device_train_batch_size=6),
        train_dataset=Dataset.from_list([preference() for _ in range(120)]),
        processing_class=word_tokenizer(),
        peft_config=LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05),
    )
    train_and_show(trainer)


if __name__ == "__main__":
    run(main)
