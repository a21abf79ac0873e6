"""The names of the EEG biomarkers, and their bands and regions."""

from fedmdd_common.signals.biomarkers import FEATURE_TYPE, Biomarker, BiomarkerPanel

BANDS_HZ = {"delta": (1, 4), "theta": (4, 8), "alpha": (8, 13), "beta": (13, 30)}
REGIONS = {
    "frontal": ("Fp1", "Fpz", "Fp2", "F7", "F3", "Fz", "F4", "F8"),
    "posterior": ("P7", "P3", "Pz", "P4", "P8", "O1", "O2"),
}
PANEL = BiomarkerPanel(
    [
        *(
            Biomarker(
                f"eeg.relative_power.{band}.{region}",
                "fraction",
                f"Relative {band} power",
                REGIONS.get(region, ()),
            )
            for band in BANDS_HZ
            for region in ("global", *REGIONS)
        ),
        Biomarker("eeg.frontal_alpha_asymmetry", "log ratio"),
        Biomarker("eeg.prefrontal_alpha_asymmetry", "log ratio"),
        Biomarker("eeg.alpha_peak_frequency", "Hz"),
        Biomarker("eeg.aperiodic_exponent", "exponent"),
        Biomarker("eeg.theta_cordance.frontal", "z"),
        *(Biomarker(f"eeg.connectivity.{band}", "squared wPLI") for band in BANDS_HZ),
    ],
    # The pass band is wider than the markers' range, so that the filter's edges do not bend the spectrum.
    {"features": FEATURE_TYPE, "low_hz": 0.5, "high_hz": 40.0, "sample_rate": 100, "remove_blinks": True},
)
