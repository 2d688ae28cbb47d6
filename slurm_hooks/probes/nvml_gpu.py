"""Ask NVML about one GPU. A call that fails costs one reading, and its error is kept."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from typing import Any, Callable

import pynvml

from node_spec.hardware import gpu_model
from slurm_hooks.probes import pci
from slurm_hooks.snapshot import DOES_NOT_APPLY, FABRIC_IN_PROGRESS, HARDWARE_SLOWDOWN_BITS

# Field ids from nvml.h. Ids from 251 on were renumbered between drivers, so none of those is used.
_PLAIN_FIELDS = {
    "power_throttle_ns": 74,
    "thermal_throttle_ns": 75,
    "memory_temperature": 82,
    "recovery_action": 230,
}
_LINK_COUNT, _LINK_STATE, _LINK_BIT_ERROR_RATE = 91, 165, 220
# For each counter: the fields that total all links, then each generation's per-link fields.
_LINK_COUNTERS = {
    "nvlink_retries": ((52, 59), (161, 162), (213,)),
    "nvlink_bad_packets": ((38, 45), (163,), (208,)),
    "nvlink_failed_recoveries": ((), (), (214,)),
}
_UNION_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by valueType
_ERROR_NAMES: dict[int, str] = {
    code: name.removeprefix("NVML_ERROR_") for name, code in vars(pynvml).items() if name.startswith("NVML_ERROR_")
}
WORTH_A_RETRY = frozenset(["UNKNOWN", "NOT_READY", "TIMEOUT"])
_MAX_LINKS_TO_PROBE = 18
_VIRTUALIZATION_VGPU = 2
_PCIE_WAKING_SECONDS = 0.05  # short, since a server built with narrow slots pays it in every run


def error_name(error: Exception) -> str:
    if isinstance(error, pynvml.NVMLError):
        return _ERROR_NAMES.get(error.value, f"NVML error {error.value}")
    if isinstance(error, AttributeError):  # an older pynvml lacks the call
        return "FUNCTION_NOT_FOUND"
    return type(error).__name__


def _text(value: str | bytes) -> str:
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else value


class GpuReader:
    """Fills `readings` with the attributes of a `snapshot.Gpu`."""

    def __init__(self, index: int) -> None:
        self.errors: dict[str, str] = {}
        self.readings: dict[str, Any] = {"index": index, "errors": self.errors}
        self._handle: Any = None

    def open(self) -> bool:
        try:
            self._handle = pynvml.nvmlDeviceGetHandleByIndex(self.readings["index"])
        except Exception as error:
            self.errors["*"] = error_name(error)
        return self._handle is not None

    def _read(self, name: str, call: str, *arguments: Any, then: Callable[[Any], Any] = int) -> None:
        self._compute(name, lambda: then(self._ask(call, *arguments)))

    def _compute(self, name: str, function: Callable[[], Any]) -> None:
        try:
            self.readings[name] = function()
            self.errors.pop(name, None)
        except Exception as error:
            self.readings.pop(name, None)
            self.errors[name] = error_name(error)

    def _ask(self, call: str, *arguments: Any) -> Any:
        return getattr(pynvml, "nvmlDevice" + call)(self._handle, *arguments)

    def _fill(self, call: str, struct_type: str) -> Any:
        """Some of pynvml's calls hand their argument straight to C, and return only a status."""
        struct = getattr(pynvml, struct_type)()
        self._ask(call, ctypes.byref(struct))
        return struct

    def _fields(self, ids: Sequence[int | tuple[int, int]]) -> list[Any]:
        """Each field's value or its NVMLError. A failed entry is zero in the array, like a healthy one."""
        return [
            pynvml.NVMLError(status)
            if (status := field.nvmlReturn)
            else getattr(field.value, _UNION_MEMBERS[field.valueType])
            for field in self._ask("GetFieldValues", ids)
        ]

    def identity(self) -> None:
        self._read("pci", "GetPciInfo", then=_address)
        self._read("uuid", "GetUUID", then=_text)
        self._read("minor", "GetMinorNumber")

    def health(self) -> None:
        self._read("name", "GetName", then=_text)
        self._read("serial", "GetSerial", then=_text)
        self._read("vbios", "GetVbiosVersion", then=_text)
        self._read("vgpu", "GetVirtualizationMode", then=lambda mode: mode == _VIRTUALIZATION_VGPU)
        self._read("mig", "GetMigMode", then=lambda modes: bool(modes[0]))
        if self.readings.get("mig"):
            self._compute("mig_uuids", self._mig_uuids)
        self._read("persistence", "GetPersistenceMode", then=bool)
        self._plain_fields()
        self._memory()
        self._heat_and_power()
        self._pcie()
        self._nvlinks()
        self._compute("fabric", self._fabric)

    def processes(self) -> None:
        self._read("processes", "GetComputeRunningProcesses", then=lambda found: [p.pid for p in found])

    def inforom(self) -> None:
        self._read("inforom_valid", "ValidateInforom", then=lambda _: True)
        if self.errors.get("inforom_valid") == "CORRUPTED_INFOROM":
            self._compute("inforom_valid", lambda: False)

    def second_samples(self, pause: float, gpu_count: int) -> None:
        """Look again at what can flash: a slowdown at a clock change, links while they train or wake."""
        model = gpu_model(self.readings.get("name", ""))
        slowed = self.readings.get("clock_reasons", 0) & sum(HARDWARE_SLOWDOWN_BITS)
        links = self.readings.get("nvlinks", [])
        fabric_state = self.readings.get("fabric", {}).get("state")
        # Bridged cards and one-GPU slices have links down for good, and must not pay the pause.
        links_short = gpu_count >= 8 and model and sum(links) < model.nvlinks and not self.readings.get("mig")
        training = (links and links_short) or (gpu_count > 1 and fabric_state == FABRIC_IN_PROGRESS)
        if slowed or training:
            time.sleep(pause)
        if model and 0 < self.readings.get("pcie_width", 0) < (model.min_pcie_width or 0):
            time.sleep(min(pause, _PCIE_WAKING_SECONDS))
            self._read("pcie_width", "GetCurrPcieLinkWidth")
        if slowed:
            self._compute("clock_reasons_again", self._clock_reasons)
        if training:
            self._compute("nvlinks", self._link_states)
            self._compute("fabric", self._fabric)

    def _plain_fields(self) -> None:
        try:
            values = self._fields(list(_PLAIN_FIELDS.values()))
        except Exception as error:
            values = [error] * len(_PLAIN_FIELDS)
        for name, value in zip(_PLAIN_FIELDS, values):
            if isinstance(value, Exception):
                self.errors[name] = error_name(value)
            else:
                self.readings[name] = value

    def _memory(self) -> None:
        self._read("ecc_enabled", "GetEccMode", then=lambda modes: bool(modes[0]))
        volatile = pynvml.NVML_VOLATILE_ECC
        self._read("ecc_corrected", "GetTotalEccErrors", pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, volatile)
        self._read("ecc_uncorrected", "GetTotalEccErrors", pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, volatile)
        self._compute("sram_threshold_exceeded", self._sram_threshold_exceeded)
        row_facts = ("correctable", "uncorrectable", "pending", "failed")
        self._read("remapped_rows", "GetRemappedRows", then=lambda rows: dict(zip(row_facts, rows)))
        self._read("banks_without_spares", "GetRowRemapperHistogram", then=lambda banks: banks.none)
        self._read(
            "repairs_pending",
            "GetRepairStatus",
            then=lambda flags: [part for part, pending in zip(("memory channel", "TPC"), flags) if pending],
        )
        self._compute("unrepairable_memory", self._unrepairable_memory)
        self._read("retirement_pending", "GetRetiredPagesPendingStatus", then=bool)
        self._compute("retired_pages", lambda: sum(len(self._ask("GetRetiredPages", why)) for why in (0, 1)))

    def _unrepairable_memory(self) -> bool:
        # pynvml 13.620 gives this struct a version field that nvml.h lacks. Its own call then reads
        # the word after the flag, and always says no. This reads either layout.
        version = 0x1000008
        words = (ctypes.c_uint * 2)(version, 0)
        status = pynvml._nvmlGetFunctionPointer("nvmlDeviceGetUnrepairableMemoryFlag_v1")(self._handle, words)
        if status:
            raise pynvml.NVMLError(status)
        return bool(words[1] if words[0] == version else words[0])

    def _sram_threshold_exceeded(self) -> bool:
        return bool(self._fill("GetSramEccErrorStatus", "c_nvmlEccSramErrorStatus_v1_t").bThresholdExceeded)

    def _heat_and_power(self) -> None:
        self._compute("clock_reasons", self._clock_reasons)
        self._read("temperature", "GetTemperature", pynvml.NVML_TEMPERATURE_GPU)
        self._read("temperature_margin", "GetMarginTemperature")
        if "temperature_margin" not in self.readings:
            self._read("temperature_limit", "GetTemperatureThreshold", pynvml.NVML_TEMPERATURE_THRESHOLD_GPU_MAX)
            memory_max = pynvml.NVML_TEMPERATURE_THRESHOLD_MEM_MAX
            self._read("memory_temperature_limit", "GetTemperatureThreshold", memory_max)
        self._read("power_limit_milliwatts", "GetEnforcedPowerLimit")
        self._read("default_power_limit_milliwatts", "GetPowerManagementDefaultLimit")
        self._read("energy_millijoules", "GetTotalEnergyConsumption")

    def _clock_reasons(self) -> int:
        return int(
            _first_supported(
                lambda: self._ask("GetCurrentClocksEventReasons"),
                lambda: self._ask("GetCurrentClocksThrottleReasons"),
            )
        )

    def _pcie(self) -> None:
        self._read("pcie_width", "GetCurrPcieLinkWidth")
        self._read("pcie_max_generation", "GetMaxPcieLinkGeneration")
        self._read("pcie_replays", "GetPcieReplayCounter")
        if "pci" in self.readings:
            self.readings.update(pci.aer_counters(self.readings["pci"]))

    def _nvlinks(self) -> None:
        self._compute("nvlinks", self._link_states)
        active = [link for link, up in enumerate(self.readings.get("nvlinks", [])) if up]
        if active:
            for name, sources in _LINK_COUNTERS.items():
                self._link_counter(name, sources, active)
            self._compute("nvlink_bit_error_rate", lambda: self._bit_error_rate(active))

    def _link_states(self) -> list[bool]:
        count = self._field_or(_LINK_COUNT, 0) or _MAX_LINKS_TO_PROBE
        states: list[bool | None] = []
        for link in range(count):
            try:
                # A link asleep to save power is healthy, and only the field tells it from a dead one.
                states.append(bool(self._ask("GetNvLinkState", link) or self._field_or((_LINK_STATE, link), 0)))
            except pynvml.NVMLError as error:
                if error_name(error) not in DOES_NOT_APPLY:
                    raise
                states.append(None)
        if all(state is None for state in states):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        while states[-1] is None:
            states.pop()
        return [bool(state) for state in states]

    def _field_or(self, field: int | tuple[int, int], default: int) -> int:
        try:
            return int(self._supported_fields([field])[0])
        except pynvml.NVMLError:
            return default

    def _supported_fields(self, ids: Sequence[int | tuple[int, int]]) -> list[Any]:
        values = self._fields(ids) if ids else [pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)]
        for value in values:
            if isinstance(value, Exception):
                raise value
        return values

    def _on_each_link(self, fields: tuple[int, ...], links: list[int]) -> list[Any]:
        self._supported_fields([(field, links[0]) for field in fields])  # spares asking all 18 in vain
        return self._supported_fields([(field, link) for field in fields for link in links])

    def _link_counter(self, name: str, sources: tuple[tuple[int, ...], ...], links: list[int]) -> None:
        totals, up_to_hopper, from_blackwell = sources
        self._compute(
            name,
            lambda: _first_supported(
                lambda: sum(self._supported_fields(totals)),
                lambda: sum(self._on_each_link(up_to_hopper, links)),
                lambda: sum(self._on_each_link(from_blackwell, links)),
            ),
        )

    def _bit_error_rate(self, links: list[int]) -> float:
        # The exponent is in bits 0-7 and the mantissa in 8-11. 15e-255 stands for no errors.
        packed = self._on_each_link((_LINK_BIT_ERROR_RATE,), links)
        return float(max((rate >> 8 & 0xF) * 10.0 ** -(rate & 0xFF) for rate in packed))

    def _fabric(self) -> dict[str, int]:
        info = _first_supported(
            lambda: self._fill("GetGpuFabricInfoV", "c_nvmlGpuFabricInfo_v3_t"),
            lambda: self._fill("GetGpuFabricInfoV", "c_nvmlGpuFabricInfo_v2_t"),
            lambda: self._fill("GetGpuFabricInfo", "c_nvmlGpuFabricInfo_t"),
        )
        if not info.state:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return {
            "state": info.state,
            "status": info.status,
            "health_mask": getattr(info, "healthMask", 0),
            "health_summary": getattr(info, "healthSummary", 0),
        }

    def _mig_uuids(self) -> list[str]:
        uuids = []
        for slot in range(self._ask("GetMaxMigDeviceCount")):
            try:
                uuids.append(_text(pynvml.nvmlDeviceGetUUID(self._ask("GetMigDeviceHandleByIndex", slot))))
            except pynvml.NVMLError_NotFound:
                continue
        return uuids


def _address(info: Any) -> str:
    return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0"


def _first_supported(*attempts: Callable[[], Any]) -> Any:
    """The answer of the newest call that this driver and this pynvml both have."""
    for attempt in attempts[:-1]:
        try:
            return attempt()
        except (pynvml.NVMLError, AttributeError) as error:
            if error_name(error) not in DOES_NOT_APPLY:
                raise
    return attempts[-1]()
