"""Generates long texts from a Llama by sampling and by beam search, with a growing cache."""

from common import checksum, run
from common.language import sentence, small_llama, word_tokenizer


def main():
    model, tokenizer = small_llama(width=128).eval(), word_tokenizer()
    for prompt_count, length, strategy in [
        (16, 256, {"do_sample": True, "top_p": 0.9}),
        (4, 96, {"num_beams": 4}),
    ]:
        prompts = [sentence(32, 64) for _ in range(prompt_count)]
        generated = model.generate(
            **tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt"),
            min_new_tokens=length,
            max_new_tokens=length,
            return_dict_in_generate=True,
            output_logits=True,
            **strategy,
        )
        print("tokens", checksum([generated.sequences]), "logits", checksum(generated.logits))


if __name__ == "__main__":
    run(main)
