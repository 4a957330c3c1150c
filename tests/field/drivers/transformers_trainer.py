"""Trains a Llama with Trainer: accumulation, checkpointing, loader workers and long evaluations."""

from common import run
from common.language import TRAINER_OPTIONS, sentence, small_llama, train_and_show, word_tokenizer
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments


def main():
    tokenizer = word_tokenizer()
    texts = [tokenizer(sentence(40, 64)) for _ in range(1120)]
    trainer = Trainer(
        model=small_llama(),
        args=TrainingArguments(
            **TRAINER_OPTIONS,
            max_steps=20,
            per_device_train_batch_size=8,
            per_device_eval_batch_size=16,
            gradient_accumulation_steps=3,
            gradient_checkpointing=True,
            dataloader_num_workers=2,
            eval_strategy="steps",
            eval_steps=10,
        ),
        train_dataset=texts[:480],
        eval_dataset=texts[480:],
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    train_and_show(trainer)


if __name__ == "__main__":
    run(main)
