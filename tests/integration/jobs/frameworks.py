"""frameworks.py OUTPUT FRAMEWORK trains for three epochs of 10 steps, saving as it goes, and then
again from some of those checkpoints. The model notes the rows that it is given."""

import sys

import torch
import torch.distributed as dist
from job import attempt, write_results
from torch.utils.data import DataLoader

import latentd

OUTPUT, EPOCHS = sys.argv[1], 3
RESUMES = [4, 10, 16]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(8, 1)
        self.seen = []

    def forward(self, x, id, return_loss=True):
        self.seen.append(id.tolist())
        return {"loss": self.layer(x / 1000).square().mean()}

    def outcome(self):
        return {"seen": self.seen, "weights": self.layer.weight.flatten().tolist()}


def rows():
    return latentd.connect().dataset("numbers").rows(global_batch_size=100, seed=5)


def with_accelerate(resume):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Model()
    wrapped, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.01), rows()
    )
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(f"{OUTPUT}/{resume}")
    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            accelerator.backward(wrapped(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if not resume and (step := epoch * len(loader) + batch.step + 1) in RESUMES:
                accelerator.save_state(f"{OUTPUT}/{step}")
    accelerator.wait_for_everyone()
    return model.outcome()


def misuse_accelerate():
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(
        cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False)
    )
    return next(iter(accelerator.prepare(DataLoader(rows(), batch_size=1))))


def transformers_arguments(output, **options):
    from transformers import TrainingArguments

    return TrainingArguments(
        output, use_cpu=True, ddp_backend="gloo", report_to=[], disable_tqdm=True, **options
    )


def with_transformers(resume):
    from latentd.hf import Trainer

    # Accumulation makes the Trainer read ahead of the step that it is on.
    arguments = transformers_arguments(
        f"{OUTPUT}/{resume}",
        num_train_epochs=EPOCHS,
        gradient_accumulation_steps=2,
        save_steps=1,
        learning_rate=0.01,
    )
    model = Model()
    trainer = Trainer(model, arguments, train_dataset=rows(), eval_dataset=rows())
    trainer.train(resume and f"{OUTPUT}/None/checkpoint-{resume // 2}")
    outcome, model.seen = model.outcome(), []
    return outcome | {"evaluations": [trainer.evaluate()["eval_loss"] for _ in range(2)]}


def misuse_transformers():
    from transformers import Trainer

    arguments = transformers_arguments(f"{OUTPUT}/misuse")
    return Trainer(Model(), arguments, train_dataset=rows()).train()


def with_lightning(resume):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def train_dataloader(self):
            return rows()

        def training_step(self, batch, index):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    savers = [
        ModelCheckpoint(OUTPUT, "{step}", save_top_k=-1, every_n_train_steps=2),
        ModelCheckpoint(OUTPUT, "end-{step}", save_top_k=-1, every_n_epochs=1),
    ]
    module = Module()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=EPOCHS,
        logger=False,
        enable_progress_bar=False,
        callbacks=[] if resume else savers,
        enable_checkpointing=not resume,
    )
    name = f"end-step={-resume}" if resume and resume < 0 else f"step={resume}"
    trainer.fit(module, ckpt_path=resume and f"{OUTPUT}/{name}.ckpt")
    return module.model.outcome()


framework = sys.argv[2]
# For Lightning, -10 stands for the checkpoint made after step 10's epoch has ended.
points = [None, *RESUMES, *([-10] if framework == "lightning" else [])]
results = {"runs": [[abs(point or 0), globals()[f"with_{framework}"](point)] for point in points]}
if misuse := globals().get(f"misuse_{framework}"):
    results["misuse"] = attempt(misuse)
write_results(OUTPUT, results)
dist.destroy_process_group()
