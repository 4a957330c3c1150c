import time

from support.hangs import TORCHRUN, hang_of, labels_of, start


def test_lightning_logs_across_ranks_from_one(tmp_path):
    program = """
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(4, 1)

            def training_step(self, batch, index):
                return self.layer(batch).square().mean()

            def on_train_epoch_end(self):
                if self.trainer.is_global_zero:  # <- blame
                    self.all_gather(torch.ones(3))  # <- gather

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, **quiet)
        trainer.fit(Model(), DataLoader(torch.randn(32, 4), batch_size=4))
    """
    with start(tmp_path, program) as running:
        job = running.until_report()
    assert (job.blamed, hang_of(job)["standstill"]) == ("blame", "mismatch")
    assert "rank 0" in labels_of(job)["gather"]


def test_the_trainer_evaluates_on_one_rank(tmp_path):
    program = """
        from transformers import Trainer, TrainerCallback, TrainingArguments

        class Model(nn.Linear):
            def forward(self, x, labels):
                scores = super().forward(x)
                return {"loss": (scores[:, 0] - labels).square().mean(), "logits": scores}

        class Evaluate(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.is_world_process_zero and state.global_step == 3:  # <- blame
                    trainer.evaluate(rows)

        rows = [{"x": torch.randn(4), "labels": 1.0} for _ in range(96)]
        arguments = TrainingArguments(
            "out.d", use_cpu=True, ddp_backend="gloo", save_strategy="no", report_to=[]
        )
        trainer = Trainer(Model(4, 1), arguments, train_dataset=rows, callbacks=[Evaluate()])
        trainer.train()
    """
    with start(tmp_path, program, launcher=TORCHRUN) as running:
        job = running.until_report()
    assert (job.blamed, hang_of(job)["standstill"]) == ("blame", "mismatch")


def test_lightning_syncs_later_what_one_rank_has_logged(tmp_path):
    program = """
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(4, 1)

            def training_step(self, batch, index):
                return self.layer(batch).square().mean()

            def on_train_epoch_end(self):
                if self.trainer.is_global_zero:  # <- blame
                    self.log("score", torch.ones(()), sync_dist=True)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=3)
        trainer.fit(Model(), DataLoader(torch.randn(32, 4), batch_size=4))
    """
    with start(tmp_path, program) as running:
        running.until_report()
        time.sleep(3)
        job = running.job
    assert (job.blamed, hang_of(job)["is_certain"], job.times_shown) == ("blame", False, 1)
