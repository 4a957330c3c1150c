"""Rewards LoRA adapters for even words with trl's GRPOTrainer, which samples as it trains."""

from common import run
from common.language import TRAINER_OPTIONS, sentence, small_llama, train_and_show, word_tokenizer
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer


def distinct_even_words(completions, **_):
    return [float(sum(word[-1] in "02468" for word in set(text.split()))) for text in completions]


def main():
    trainer = GRPOTrainer(
        model=small_llama(),
        reward_funcs=distinct_even_words,
        args=GRPOConfig(
            **TRAINER_OPTIONS,
            max_steps=20,
            per_device_train_batch_size=16,
            num_generations=4,
            max_completion_length=12,
            beta=0.04,
        ),
        train_dataset=Dataset.from_dict({"prompt": [sentence(12, 24) for _ in range(80)]}),
        processing_class=word_tokenizer(),
        peft_config=LoraConfig(task_type="CAUSAL_LM"),
    )
    train_and_show(trainer)


if __name__ == "__main__":
    run(main)
