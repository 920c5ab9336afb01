"""robointer/vanilla on a frozen SmolVLM's cached states: minutes on two cores."""

from ml_collections import ConfigDict

from visuomotor import load_config


def get_config() -> ConfigDict:
    config, planner = load_config("robointer/vanilla"), load_config("robointer/planner_small")
    config.update({key: planner[key] for key in ("data", "mesh", "compute", "vlm", "plan")})
    config.update(steps=2000, batch_size=32, log_every=20, checkpoint_every=1000, horizon=8, every=5)
    config.vlm.tuning = "frozen"
    config.head.update(layer=15, queries=8, query_heads=4, width=96, layers=2, heads=4)
    config.head.update(predicts="actions", draws=2, dropout=0.0, guidance=1.0)
    config.optimizer.update(learning_rate=2e-3, warmup_fraction=0.03, final_fraction=0.01, weight_decay=0.01)
    return config
