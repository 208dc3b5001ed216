"""The process-wide settings of TorchSparse 2.1's convolutions.

Only `kmap_mode`, `downsample_mode` and negative coordinates change results. The rest choose among
TorchSparse's algorithms, so they are kept and not read.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from torch import nn


class Dataflow(Enum):
    ImplicitGEMM = 0
    GatherScatter = 1
    FetchOnDemand = 2
    CodedCSR = 3


class ConvMode(Enum):
    mode0 = 0
    mode1 = 1
    mode2 = 2


class AttributeDict(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"config: expected a setting among {list(self)}, found {name}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def copy(self) -> "AttributeDict":
        return AttributeDict(self)


# The first of each is the default.
_MODES = {
    "kmap_mode": ("hashmap_on_the_fly", "hashmap"),
    "downsample_mode": ("spconv", "minkowski"),
}


class _Settings:
    def __init__(self) -> None:
        self.asked: dict[str, str] = {}  # Through set_kmap_mode and set_downsample_mode.
        self.default = AttributeDict(
            {name: choices[0] for name, choices in _MODES.items()},
            dataflow=Dataflow.ImplicitGEMM,
            ifsort=False,
            split_mask_num=1,
            split_mask_num_bwd=3,
            epsilon=0.0,
            mm_thresh=0,
            FOD_fusion=True,
        )
        self.chosen: AttributeDict | None = None
        self.conv_mode = ConvMode.mode0
        self.allow_negative = False


_settings = _Settings()


def checked_mode(where: str, name: str, value: str) -> str:
    if value not in _MODES[name]:
        raise ValueError(f"{where}: expected a {name} among {_MODES[name]}, found {value!r}.")
    return value


def mode_of(where: str, config: Mapping[str, Any] | None, name: str) -> str:
    """From a layer's own config, else from the global one, else from the default."""
    if config is None:
        config = _settings.default if _settings.chosen is None else _settings.chosen
    return checked_mode(where, name, config.get(name, _settings.default[name]))


def get_default_conv_config(
    conv_mode: ConvMode = ConvMode.mode0, training: bool = False
) -> AttributeDict:
    """Not a copy: as in TorchSparse, a change to it reaches every layer that has no other."""
    return _settings.default


def get_global_conv_config() -> AttributeDict | None:
    return _settings.chosen


def set_global_conv_config(conv_config: AttributeDict) -> None:
    for name in _MODES:
        mode_of("set_global_conv_config", conv_config, name)
    for name, value in _settings.default.items():
        conv_config.setdefault(name, value)
    _settings.chosen = conv_config


def clear_global_conv_config() -> None:
    _settings.chosen = None


def _set_mode(name: str, value: str) -> None:
    _settings.asked[name] = checked_mode(f"set_{name}", name, value)


def check_setters_agree(where: str) -> None:
    """The builds of 2.1 disagree on these setters, so either reading could be the wrong one."""
    for name, asked in _settings.asked.items():
        if (used := mode_of(where, None, name)) != asked:
            config = "default" if _settings.chosen is None else "global"
            raise ValueError(
                f"{where}: expected the {name} {asked!r} of set_{name}, found {used!r} in the "
                "config. TorchSparse 2.1's first wheels follow that call, and builds from its "
                "source ignore it.\nFor a model from a source build, remove the call. Otherwise "
                f"set F.conv_config.get_{config}_conv_config().{name} = {asked!r}"
            )


def set_kmap_mode(kmap_mode: str) -> None:
    _set_mode("kmap_mode", kmap_mode)


def get_kmap_mode() -> str:
    return _settings.asked.get("kmap_mode", _MODES["kmap_mode"][0])


def set_downsample_mode(downsample_mode: str) -> None:
    _set_mode("downsample_mode", downsample_mode)


def get_downsample_mode() -> str:
    return _settings.asked.get("downsample_mode", _MODES["downsample_mode"][0])


def set_conv_mode(conv_mode: int | ConvMode) -> None:
    _settings.conv_mode = ConvMode(conv_mode)


def get_conv_mode() -> ConvMode:
    return _settings.conv_mode


def set_allow_negative_coordinates(allow_negative_coordinates: bool) -> None:
    _settings.allow_negative = allow_negative_coordinates


def get_allow_negative_coordinates() -> bool:
    return _settings.allow_negative


def tune(model: nn.Module, data_loader: Any, *args: Any, **options: Any) -> None:
    """TorchSparse times its algorithms here. gridkit picks its own at each call."""
