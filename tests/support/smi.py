"""`nvidia-smi -q -x` output in the real layout, for a healthy H100 unless a value is changed."""

from xml.etree import ElementTree

_REASONS = (
    "gpu_idle",
    "sw_power_cap",
    "hw_slowdown",
    "hw_thermal_slowdown",
    "hw_power_brake_slowdown",
    "sw_thermal_slowdown",
)
_HEALTHY = {
    "product_name": "NVIDIA H100 80GB HBM3",
    "persistence_mode": "Enabled",
    "mig_mode/current_mig": "Disabled",
    "vbios_version": "96.00.99.00.0D",
    "gpu_virtualization_mode/virtualization_mode": "Pass-Through",
    "gpu_recovery_action": "None",
    "pci/pci_gpu_link_info/pcie_gen/max_link_gen": "5",
    "pci/pci_gpu_link_info/pcie_gen/current_link_gen": "1",
    "pci/pci_gpu_link_info/link_widths/current_link_width": "16x",
    "pci/replay_counter": "150",
    **{f"clocks_event_reasons/clocks_event_reason_{reason}": "Not Active" for reason in _REASONS},
    "ecc_mode/current_ecc": "Enabled",
    "ecc_errors/volatile/sram_correctable": "0",
    "ecc_errors/volatile/sram_uncorrectable_parity": "0",
    "ecc_errors/volatile/dram_correctable": "4",
    "ecc_errors/volatile/dram_uncorrectable": "0",
    "ecc_errors/aggregate/dram_uncorrectable": "3",
    "ecc_errors/aggregate/sram_threshold_exceeded": "No",
    "ecc_errors/channel_repair_pending": "No",
    "ecc_errors/tpc_repair_pending": "No",
    "retired_pages/pending_retirement": "N/A",
    "remapped_rows/remapped_row_corr": "0",
    "remapped_rows/remapped_row_unc": "2",
    "remapped_rows/remapped_row_pending": "No",
    "remapped_rows/remapped_row_failure": "No",
    "remapped_rows/row_remapper_histogram/row_remapper_histogram_none": "0 bank(s)",
    "temperature/gpu_temp": "30 C",
    "temperature/gpu_temp_tlimit": "57 C",
    "gpu_power_readings/current_power_limit": "700.00 W",
    "gpu_power_readings/default_power_limit": "700.00 W",
    "fabric/state": "Completed",
    "fabric/status": "Success",
    "fabric/health/route_unhealthy": "False",
}


def capture(gpus=8, changes=None, on_gpu=3):
    """`changes` maps a path to its text on one GPU; None leaves the element out."""
    root = ElementTree.Element("nvidia_smi_log")
    ElementTree.SubElement(root, "driver_version").text = "580.105.08"
    for index in range(gpus):
        gpu = ElementTree.SubElement(root, "gpu", id=f"00000000:{0x8A + index:02X}:00.0")
        values = {"uuid": f"GPU-{index:08}", "minor_number": str(index), **_HEALTHY}
        for path, text in {**values, **((changes or {}) if index == on_gpu else {})}.items():
            element = gpu
            for tag in path.split("/") if text is not None else ():
                found = element.find(tag)
                element = ElementTree.SubElement(element, tag) if found is None else found
            element.text = text
    ElementTree.indent(root, "\t")
    head = '<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v13.dtd">\n'
    return head + ElementTree.tostring(root, "unicode") + "\n"
