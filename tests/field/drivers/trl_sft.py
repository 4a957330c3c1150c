"""Fine-tunes LoRA adapters on a Llama with trl's SFTTrainer and gradient accumulation."""

from common import run
from common.language import TRAINER_OPTIONS, sentence, small_llama, train_and_show, word_tokenizer
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer


def main():
    trainer = SFTTrainer(
        model=small_llama(),
        args=SFTConfig(
            **TRAINER_OPTIONS,
            max_steps=20,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
        ),
        train_dataset=Dataset.from_dict({"text": [sentence(40, 64) for _ in range(320)]}),
        processing_class=word_tokenizer(),
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    )
    train_and_show(trainer)


if __name__ == "__main__":
    run(main)
