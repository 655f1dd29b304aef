"""What `lakemill doctor` says about training."""


def devices() -> str:
    import torch

    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if not names:
        return f"no GPU, so training will use the CPU with gloo (torch {torch.__version__})"
    kinds = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    return f"{kinds}, with NCCL (torch {torch.__version__})"
