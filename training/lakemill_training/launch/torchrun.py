"""torchrun, started sooner. It takes torchrun's arguments."""

from lakemill.startup import collect_less_often

if __name__ == "__main__":
    collect_less_often()
    from torch.distributed.run import main

    main()
