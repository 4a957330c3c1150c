"""The real Hugging Face and Lightning trainers."""

import pytest
import torch

import torchblame
from support import ROOT, mark_at, run_watched


def test_hugging_face_names_the_loss_line_and_the_row(tmp_path):
    done, report = run_watched(ROOT / "examples/hugging_face.py", cwd=tmp_path)
    assert report["samples"] == ["5"] and "cross_entropy" in report["blame"]["function"], (
        done.stderr
    )
    assert report["blame"]["step"] is not None and "'labels': int64[1, 12]" in done.stderr
    assert ".train()" in done.stderr


@pytest.mark.filterwarnings("ignore")
def test_hugging_face_trains_as_it_does_unwatched(tmp_path):
    import transformers

    def train():
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=50)
        model = transformers.GPT2LMHeadModel(config)
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (8, 6))]
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_grad_norm=0.1,
            bf16=True,
            gradient_checkpointing=True,
            use_cpu=True,
            report_to="none",
            save_strategy="no",
        )
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        return model.lm_head.weight

    plain = train()
    with torchblame.detect_anomaly():
        assert torch.equal(train(), plain)


@pytest.mark.parametrize(("processes", "rank", "step"), [(1, None, 4), (2, 1, 2)])
def test_lightning_names_line_step_and_row_on_any_rank(tmp_path, processes, rank, step):
    script = tmp_path / "train.py"
    source = (ROOT / "examples/lightning_trainer.py").read_text()
    sampler = "batch_size=2, sampler=range(trainer.global_rank, 32, trainer.world_size))"
    script.write_text(
        source.replace("batch_size=2)", sampler).replace(
            "barebones=True,", "barebones=True, use_distributed_sampler=False,"
        )
    )
    done, report = run_watched(script, processes, env={"GLOO_SOCKET_IFNAME": "lo"})
    blame = report["blame"]
    assert (mark_at(blame), blame["rank"], blame["step"], blame["phase"]) == (
        "blame",
        rank,
        step,
        "forward",
    ), done.stderr
    assert report["samples"] == ["19"]


@pytest.mark.filterwarnings("ignore")
def test_lightnings_rate_finder_may_diverge_even_under_the_strict_default(tmp_path):
    import lightning
    from lightning.pytorch.tuner import Tuner

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.lr, self.fc, self.losses = 1e-3, torch.nn.Linear(4, 1), []

        def training_step(self, x):
            loss = self.fc(x).square().mean()
            self.losses.append(loss.detach())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    model, loader = Regressor(), torch.utils.data.DataLoader(30 * torch.randn(200, 4), 2)
    trainer = lightning.Trainer(default_root_dir=tmp_path, max_epochs=1, barebones=True)
    with torchblame.detect_anomaly():
        Tuner(trainer).lr_find(model, loader, max_lr=10, early_stop_threshold=None)
        with pytest.raises(torchblame.AnomalyError):
            torchblame.check_finite(torch.stack(model.losses))
    assert model.fc.weight.isfinite().all()


@pytest.mark.filterwarnings("ignore")
def test_lightnings_callback_gives_the_batch_of_a_prediction(tmp_path):
    import lightning

    from torchblame.lightning import StepCallback

    class Predictor(lightning.LightningModule):
        def predict_step(self, batch):
            return batch["x"] @ torch.ones(3)

    batches = [{"x": torch.ones(2, 3)}, {"x": torch.ones(2, 5)}]
    trainer = lightning.Trainer(default_root_dir=tmp_path, logger=False, callbacks=StepCallback())
    with pytest.raises(RuntimeError) as caught:
        trainer.predict(Predictor(), torch.utils.data.DataLoader(batches, None))
    assert "batch: {'x': float32[2, 5] cpu}" in str(torchblame.report_of(caught.value))
