"""A cache in a plain PyTorch loop: python pipelines/plain_loop.py CACHE"""

import sys

import timm
import torch

import logitcache

if __name__ == "__main__":
    cache, device = logitcache.Cache(sys.argv[1]), "cuda" if torch.cuda.is_available() else "cpu"
    student = timm.create_model("resnet10t", num_classes=len(cache.classes)).to(device)
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3)
    for epoch in cache.complete_epochs:
        for batch in cache.loader(epoch, batch_size=64, workers=2):
            batch = batch.to(device)
            logits = student(batch.images / 127.5 - 1)
            loss = torch.nn.functional.cross_entropy(logits, batch.soft_targets())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
