"""The arguments of `visuomotor launch`. Only the standard library is needed here."""

import argparse

_SETTINGS = "--config.KEY=VALUE changes any setting, as for `visuomotor train`."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    schedulers = parser.add_subparsers(required=True, dest="scheduler", metavar="{tpu,gke,slurm}")

    def add(name: str, summary: str, tool: str, devices: str) -> argparse.ArgumentParser:
        sub = schedulers.add_parser(name, help=summary, description=summary, epilog=_SETTINGS)
        sub.add_argument("config", metavar="PRESET_OR_FILE", help="such as terra/paper")
        sub.add_argument("--data", action="append", required=True, metavar="PATH", help="a dataset or root; repeatable")
        sub.add_argument("--workdir", required=True, metavar="DIR", help="the run folder, which every host must see")
        sub.add_argument("--devices", required=True, metavar="CHIP-COUNT", help=devices)
        sub.add_argument("--name", help="of the job (default: made from the workdir)")
        sub.add_argument("--max-restarts", type=int, default=50, metavar="N", help="(default: %(default)s)")
        sub.add_argument("--grace", type=int, default=300, metavar="SECONDS", help="for a save (default: %(default)s)")
        sub.add_argument("--flag", action="append", default=[], dest="flags", metavar="FLAG", help=tool)
        sub.add_argument("--dry-run", action="store_true", help="print what would run, and contact nothing")
        return sub

    passed = "one more flag for {}, as in --flag={}; repeatable"
    one_slice = "one slice, such as v5e-256"
    tpu = add("tpu", "Train on Cloud TPU VMs.", passed.format("gcloud's create", "--reserved"), one_slice)
    gke = add("gke", "Train on GKE's TPUs, with xpk.", passed.format("xpk", "--priority=high"), one_slice)
    slurm = add("slurm", "Train on a Slurm cluster.", passed.format("sbatch", "--qos=long"), "such as h100-16")

    for cloud in (tpu, gke):
        cloud.add_argument("--zone", required=True, help="such as us-west4-a")
        cloud.add_argument("--project", help="(default: gcloud's)")
        cloud.add_argument("--slices", type=int, default=1, metavar="N", help="(default: %(default)s)")
    tpu.add_argument("--spot", action="store_true", help="ask for Spot VMs")
    sent = "a variable to copy to the hosts, such as WANDB_API_KEY; repeatable"
    tpu.add_argument("--env", action="append", default=[], dest="passed", metavar="NAME", help=sent)
    gke.add_argument("--cluster", required=True, help="one that xpk created")
    gke.add_argument("--image", required=True, help="built from launch/Dockerfile, and pushed")
    slurm.add_argument("--partition")
    slurm.add_argument("--time", help="the limit for each start, in sbatch's format")
    slurm.add_argument("--gpus-per-node", type=int, metavar="N", help="(default: 8, or all if there are fewer)")
    slurm.add_argument("--cpus-per-gpu", type=int, default=8, metavar="N", help="(default: %(default)s)")
