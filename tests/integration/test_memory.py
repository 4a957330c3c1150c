"""A pile-up under a real trainer, until the memory that the process is allowed has run out."""

import pytest

from support import mark_at, run_watched, write_script

PRELUDE = """
    import resource, torch
    from torch import nn

    def limit(megabytes):
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + megabytes * 2**20, resource.RLIM_INFINITY))

    def wide():
        return nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 4))
"""

TRAINER = """
    from transformers import Trainer, TrainingArguments

    class Logging(Trainer):
        def compute_loss(self, model, inputs, **_):
            if self.state.global_step == 2:
                limit(400)
            self.probes.append(model(inputs["input"]).std())  # <- blame
            return model(inputs["input"]).square().mean()

    options = TrainingArguments("out", max_steps=200, report_to=[], use_cpu=True, disable_tqdm=True)
    trainer = Logging(wide(), options, train_dataset=[{"input": torch.ones(512, 4)}] * 64)
    trainer.probes = []
    trainer.train()
"""

LIGHTNING = """
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.step_outputs = wide(), []

        def training_step(self, batch, index):
            if index == 2:
                limit(400)
            hidden = self.net[:2](batch)
            self.step_outputs.append({"hidden": hidden.detach(), "index": index})  # <- blame
            return self.net[2](hidden).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loader = torch.utils.data.DataLoader([torch.ones(4096, 4)] * 200)
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(Model(), loader)
"""


@pytest.mark.parametrize(("source", "name"), [(TRAINER, ".probes"), (LIGHTNING, ".step_outputs")])
def test_a_pile_up_is_named(source, name, tmp_path):
    done, report = run_watched(write_script(tmp_path, PRELUDE + source))
    print(done.stderr[done.stderr.find("torchblame: ") :])
    assert (report["kind"], mark_at(report["blame"])) == ("out_of_memory", "blame"), done.stderr
    assert f"{name} holds" in report["message"]
