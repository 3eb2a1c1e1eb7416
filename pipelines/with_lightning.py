"""A cache in Lightning, on any number of devices: python pipelines/with_lightning.py CACHE [DEVICES]"""

import sys

import lightning
import timm
import torch

import logitcache


class Student(lightning.LightningModule):
    def __init__(self, cache: logitcache.Cache) -> None:
        super().__init__()
        self.cache, self.network = cache, timm.create_model("resnet10t", num_classes=len(cache.classes))

    def train_dataloader(self) -> object:
        # Built once: Lightning calls its `set_epoch`, which brings new views.
        return self.cache.loader(batch_size=32, rank=self.global_rank, world_size=self.trainer.world_size)

    def training_step(self, batch: logitcache.Batch) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.network(batch.images / 127.5 - 1), batch.soft_targets())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    cache = logitcache.Cache(sys.argv[1])
    trainer = lightning.Trainer(max_epochs=cache.epochs, devices=sys.argv[2] if sys.argv[2:] else "auto")
    trainer.fit(Student(cache))
