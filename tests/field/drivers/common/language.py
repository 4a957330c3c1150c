"""A toy language, its tokenizer, a Llama for it, and a quiet way to run Hugging Face's trainers."""

import random

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback

from common import show_training

SPECIAL_TOKENS = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
WORDS = [f"w{index}" for index in range(509)]
VOCABULARY = {token: index for index, token in enumerate([*SPECIAL_TOKENS.values(), *WORDS])}
TRAINER_OPTIONS = {
    "output_dir": "trained",
    "use_cpu": True,
    "bf16": False,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def sentence(shortest, longest):
    """Words that count upwards from a random one, which a model can learn to continue."""
    first, length = random.randrange(len(WORDS)), random.randint(shortest, longest)
    return " ".join(WORDS[(first + offset) % len(WORDS)] for offset in range(length))


def word_tokenizer():
    backend = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIAL_TOKENS)


def small_llama(width=64):
    config = LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=VOCABULARY["<pad>"],
        eos_token_id=VOCABULARY["<eos>"],
        bos_token_id=None,
    )
    return LlamaForCausalLM(config)


def train_and_show(trainer):
    # The trainer's own printing has timings in it, which differ from run to run.
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    history = trainer.state.log_history
    losses = [entry[key] for entry in history for key in ("loss", "eval_loss") if key in entry]
    show_training(losses, trainer.model.parameters())
