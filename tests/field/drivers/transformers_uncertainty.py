"""Labels a pool in rounds, picking the sentences on which Monte Carlo dropout disagrees most."""

import torch
from common import descend, run, show_training
from common.language import VOCABULARY, sentence, word_tokenizer
from torch.utils.data import DataLoader, Subset, TensorDataset
from transformers import BertConfig, BertForSequenceClassification


def probabilities(model, loader):
    with torch.no_grad():
        return torch.cat([model(ids).logits.softmax(1) for ids, _ in loader])


def disagreement(model, loader):
    model.train()
    samples = [probabilities(model, loader) for _ in range(5)]
    votes = torch.stack([each.argmax(1) for each in samples])
    return votes.float().var(0)


def main():
    ids = word_tokenizer()([sentence(8, 8) for _ in range(128)], return_tensors="pt").input_ids
    labels = (ids[:, 0] > len(VOCABULARY) // 2).long()
    pool = TensorDataset(ids, labels)
    config = BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = BertForSequenceClassification(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    whole, labelled, losses = DataLoader(pool, 64, num_workers=1), list(range(48)), []
    for _ in range(3):
        model.train()
        for rows, classes in DataLoader(Subset(pool, labelled), 8, shuffle=True):
            losses.append(descend(optimizer, model(rows, labels=classes).loss))
        model.eval()
        labelled += disagreement(model, whole).topk(16).indices.tolist()
        model.eval()
        print("accuracy", (probabilities(model, whole).argmax(1) == labels).float().mean().item())
    show_training(losses, model.parameters())


if __name__ == "__main__":
    run(main)
