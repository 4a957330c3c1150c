"""Findings on real stacks: none in a healthy run, and the right line for a planted fault."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import mark_at, related_marks, run_watched, text_of, write_script
from support.findings import findings_of

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS = 40
SIZES = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def run_trainer(model, folder, **arguments):
    from transformers import Trainer, TrainingArguments

    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (64, 8))]
    settings = {"max_steps": STEPS, "warmup_steps": 5, "learning_rate": 1e-3, "eval_steps": 20}
    settings |= {"report_to": [], "use_cpu": True, "disable_tqdm": True, "eval_strategy": "steps"}
    options = TrainingArguments(folder, per_device_train_batch_size=4, **settings | arguments)
    Trainer(model, options, train_dataset=samples, eval_dataset=samples[:8]).train()  # <- train


def llama_with_lora(folder, is_reentrant=False, keeps_input_gradients=True):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    base = LlamaForCausalLM(LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=False))
    model = get_peft_model(base, LoraConfig(r=2, modules_to_save=["lm_head"]))
    base.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    if not keeps_input_gradients:
        base.disable_input_require_grads()
    run_trainer(model, folder, gradient_accumulation_steps=2, bf16=True)


def reentrant_lora(folder):
    llama_with_lora(folder, is_reentrant=True)


def mixture_of_experts(folder, experts_for_token=2, balances=True):
    from transformers import MixtralConfig, MixtralForCausalLM

    routing = {"num_experts_per_tok": experts_for_token, "output_router_logits": balances}
    config = MixtralConfig(**SIZES, **HEADS, **routing, num_local_experts=8)
    run_trainer(MixtralForCausalLM(config), folder, eval_strategy="no")


def bert_with_an_unused_pooler(folder):
    from transformers import BertConfig, BertForMaskedLM, BertModel

    model = BertForMaskedLM(config := BertConfig(**SIZES, num_attention_heads=2))
    model.bert = BertModel(config)
    run_trainer(model, folder, optim="adafactor")


def lightning_gan(folder, hides_a_layer=False):
    import lightning

    class Gan(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
            self.critic = nn.Sequential(nn.Linear(2, 8), nn.LeakyReLU(), nn.Linear(8, 1))
            self.refiners = [nn.Linear(2, 2) for _ in range(2 * hides_a_layer)]  # <- hidden

        def judge(self, points, label):
            scores = self.critic(points)
            return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))

        def take_step(self, optimizer, loss_of, name):
            self.toggle_optimizer(optimizer)
            self.log(name, loss := loss_of(), prog_bar=True)
            self.manual_backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

        def fake(self):
            return nn.Sequential(self.generator, *self.refiners)(torch.randn(8, 4))

        def training_step(self, real):
            for_generator, for_critic = self.optimizers()
            self.take_step(for_generator, lambda: self.judge(self.fake(), 1), "generator")
            fake = self.fake().detach()
            self.take_step(for_critic, lambda: self.judge(real, 1) + self.judge(fake, 0), "critic")

        def configure_optimizers(self):
            return [torch.optim.Adam(each.parameters()) for each in (self.generator, self.critic)]

    quiet = {"logger": False, "enable_model_summary": False, "default_root_dir": folder}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
    trainer.fit(Gan(), torch.utils.data.DataLoader(torch.randn(8 * STEPS, 2), 8))


def soft_actor_critic(_):
    from stable_baselines3 import SAC

    options = {"learning_starts": 10, "batch_size": 16, "policy_kwargs": {"net_arch": [16]}}
    SAC("MlpPolicy", "Pendulum-v1", buffer_size=200, device="cpu", **options).learn(10 + STEPS)


def proximal_policy(_):
    from stable_baselines3 import PPO

    PPO("MlpPolicy", "CartPole-v1", n_steps=32, batch_size=16, device="cpu").learn(64)


def diffusion_with_an_average(folder):
    from diffusers import DDPMScheduler, EMAModel, UNet2DModel
    from diffusers.optimization import get_scheduler

    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(4, 1, 1, block_out_channels=[8], norm_num_groups=2, **blocks)
    noising, average = DDPMScheduler(), EMAModel(unet.parameters())
    optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-3)
    schedule = get_scheduler("cosine", optimizer, num_warmup_steps=10, num_training_steps=STEPS)
    for _ in range(STEPS):
        images, noise = torch.randn(2, 4, 1, 4, 4)
        times = torch.randint(1000, (4,))
        F.mse_loss(unet(noising.add_noise(images, noise, times), times).sample, noise).backward()
        nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        average.step(unet.parameters())
    average.copy_to(copy.deepcopy(unet).parameters())
    torch.save(average.state_dict(), folder / "average.pt")


@pytest.mark.parametrize(
    "program",
    [
        llama_with_lora,
        reentrant_lora,
        mixture_of_experts,
        bert_with_an_unused_pooler,
        lightning_gan,
        soft_actor_critic,
        proximal_policy,
        diffusion_with_an_average,
    ],
)
def test_a_healthy_run_has_no_finding(program, tmp_path):
    assert [text_of(each) for each in findings_of(program, tmp_path)] == []


def test_adapters_behind_reentrant_checkpointing(tmp_path):
    (found,) = findings_of(llama_with_lora, tmp_path, True, False)
    print(text_of(found))
    assert found["code"] == "cut-by-checkpoint" and "lora_A" in found["message"]
    assert "transformers" in found["blame"]["file"] and "train" in related_marks(found)


def test_a_router_that_picks_one_expert(tmp_path):
    found = findings_of(mixture_of_experts, tmp_path, 1, False)
    print(*map(text_of, found))
    assert [each["code"] for each in found] == ["flat-op"]
    assert "gate.weight" in found[0]["message"] and "/=" in found[0]["blame"]["source"]


def test_a_layer_in_a_list_under_lightning(tmp_path):
    (found,) = findings_of(lightning_gan, tmp_path, True)
    print(text_of(found))
    assert (found["code"], mark_at(found["blame"])) == ("unregistered-parameter", "hidden")


RANKS = """
    import os, torch, torch.distributed as dist

    def work(rank):
        dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
        bare = torch.nn.Linear(4, 1)
        model = torch.nn.parallel.DistributedDataParallel(bare, gradient_as_bucket_view=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(20):
            optimizer.zero_grad()
            x = torch.randn(8, 4)
            {}
            optimizer.step()
        dist.barrier()

    if __name__ == "__main__":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


@pytest.mark.parametrize(
    ("line", "is_fault"),
    [
        ("bare(x).square().mean().backward(); dist.all_reduce(torch.ones(1))", True),
        ("model(x).square().mean().backward()", False),
        ("with model.no_sync(): model(x).square().mean().backward()", False),
        ("bare(x).sum().backward(); [dist.all_reduce(p.grad) for p in bare.parameters()]", False),
    ],
)
def test_ranks_that_bypass_their_wrapper(line, is_fault, tmp_path):
    script = write_script(tmp_path, RANKS.format(line))
    done, report = run_watched(script, launcher=["--on-finding", "raise"])
    assert done.returncode == is_fault, done.stderr
    assert not is_fault or (report["code"], report["blame"]["line"]) == ("ddp-bypassed", 11)
