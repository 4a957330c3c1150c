"""Trains a BERT sentence encoder with the stock trainer and a loss that caches gradients."""

from common import run
from common.language import TRAINER_OPTIONS, VOCABULARY, sentence, train_and_show, word_tokenizer
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from transformers import BertConfig, BertModel


def main():
    config = BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=64,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    BertModel(config).save_pretrained("encoder")
    word_tokenizer().save_pretrained("encoder")
    model = SentenceTransformer("encoder", device="cpu")
    texts = [sentence(24, 32).split() for _ in range(640)]
    pairs = [{"anchor": " ".join(text[:16]), "positive": " ".join(text[4:])} for text in texts]
    trainer = SentenceTransformerTrainer(
        model=model,
        args=SentenceTransformerTrainingArguments(
            **TRAINER_OPTIONS, num_train_epochs=1, per_device_train_batch_size=32
        ),
        train_dataset=Dataset.from_list(pairs),
        loss=CachedMultipleNegativesRankingLoss(model, mini_batch_size=16),
    )
    train_and_show(trainer)


if __name__ == "__main__":
    run(main)
