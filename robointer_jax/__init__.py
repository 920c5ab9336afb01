"""RoboInter: intermediate representations of episodes, and the planners, executors and world models that use them."""

from visuomotor.lazy import lazy_exports

_EXPORTS = {
    "robointer_jax.annotation": ("Annotation", "Clip", "Contact", "Grade", "Skill"),
    "robointer_jax.opening": ("open_annotations",),
    "robointer_jax.formats.lerobot_writer": ("write_lerobot",),
    "robointer_jax.annotate.project": ("open_project",),
    "robointer_jax.vqa.writer": ("write_vqa",),
    "robointer_jax.vqa.reader": ("read_vqa",),
    "robointer_jax.vqa.scoring": ("score_vqa",),
    "robointer_jax.vqa.others": ("read_benchmark", "score_benchmark"),
    "robointer_jax.planner.inference": ("load_planner",),
    "robointer_jax.control": ("control_video", "controls_of"),
    "robointer_jax.settings": ("Perturbation",),
    "robointer_jax.world.inference": ("load_world",),
}
__getattr__ = lazy_exports(**{name: module for module, names in _EXPORTS.items() for name in names})
__all__ = [name for names in _EXPORTS.values() for name in names]
