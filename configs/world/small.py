"""A small world model from scratch, on the Stable Diffusion VAE at 96 pixels: under an hour on two cores."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config = load_config("world/1_3b")
    config.update(steps=3000, batch_size=16, log_every=50, checkpoint_every=1000, vae="stabilityai/sd-vae-ft-mse")
    config.update(image_size=96, history=1, future=3, every=3, shift=20.0, average=0.995)
    config.data.update(stride=3, held_out_fraction=0.15)
    config.mesh.fsdp = 1
    config.compute.update(scan=False, remat=False)
    config.model.update(
        pretrained="", width=128, layers=3, heads=4, mlp_width=384, time_width=64, context=0, change=0.3
    )
    config.text.update(model="google-t5/t5-small", tokens=16)
    config.sampling.steps = 4
    config.eval.update(clips=48, windows=5)
    config.optimizer.update(learning_rate=4e-3, warmup_fraction=0.03, final_fraction=0.05)
    return config
