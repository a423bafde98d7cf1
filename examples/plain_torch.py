"""A plain PyTorch loop that resumes exactly, on one process or on many hosts.

python examples/plain_torch.py "shards/train-*.tar"
torchrun --nproc-per-node 2 examples/plain_torch.py "s3://bucket/train-{000000..000031}.tar"

The shards need a `cls` member in each sample. Only rank 0 reads and writes the checkpoint, so the hosts
need no shared folder.
"""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist

import flash_data as fd


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--checkpoint", type=Path, default=Path("runs/plain_torch.pt"))
    parser.add_argument("--show-keys", action="store_true", help="print each batch's keys")
    args = parser.parse_args()

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    first_rank = not dist.is_initialized() or dist.get_rank() == 0
    model = torch.nn.Linear(1, 1)
    trained = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    with fd.Loader(args.shards, batch_size=8) as loader:
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        saved = [torch.load(args.checkpoint) if first_rank and args.checkpoint.exists() else {}]
        if dist.is_initialized():
            dist.broadcast_object_list(saved)
        for name, state in saved[0].items():
            parts[name].load_state_dict(state)

        for epoch in range(loader.epoch, args.epochs):
            for batch in loader:
                values = batch["cls"].float()[:, None]
                optimizer.zero_grad()
                (trained(values) - 2 * values).abs().mean().backward()
                optimizer.step()
                if args.show_keys:
                    print(json.dumps({"epoch": epoch, "keys": batch["__key__"]}) + "\n", end="", flush=True)
                if first_rank:
                    save({name: part.state_dict() for name, part in parts.items()}, args.checkpoint)
    if dist.is_initialized():
        dist.destroy_process_group()


def save(state, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)  # a kill leaves the old checkpoint or the new, never half of one


if __name__ == "__main__":
    main()
