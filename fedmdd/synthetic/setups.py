"""The four equipment and prevalence setups of synthetic hospitals."""

from dataclasses import dataclass

from fedmdd.synthetic.equipment import Amplifier, Microphone

_CHANNELS_FRONT_TO_BACK = "Fp1 Fp2 F7 F3 Fz F4 F8 T7 C3 Cz C4 T8 P7 P3 Pz P4 P8 O1 O2"


@dataclass(frozen=True)
class HospitalSetup:
    """A synthetic hospital's recording equipment and its fraction of patients."""

    amplifier: Amplifier
    microphone: Microphone
    prevalence: float


HOSPITAL_SETUPS = (
    HospitalSetup(
        Amplifier(
            channels="Fp1 F3 C3 P3 O1 F7 T3 T5 Fz Fp2 F4 C4 P4 O2 F8 T4 T6 Cz Pz",
            label="EEG {}-LE",
            reference="A1 A2",
            passband_hz=(0.5, 70),
            mains_frequency=50,
            sample_rate=256,
            gain=1.0,
        ),
        Microphone(passband_hz=(50, 7500), tilt=0, noise_dbfs=-96, sample_rate=44_100),
        prevalence=0.6,
    ),
    HospitalSetup(
        Amplifier(
            channels=_CHANNELS_FRONT_TO_BACK,
            label="{}-AVG",
            reference=_CHANNELS_FRONT_TO_BACK,
            passband_hz=(0.1, 100),
            mains_frequency=60,
            sample_rate=500,
            gain=0.7,
        ),
        Microphone(passband_hz=(100, 7000), tilt=2, noise_dbfs=-90, sample_rate=48_000),
        prevalence=0.4,
    ),
    HospitalSetup(
        Amplifier(
            channels="Fp1 Fp2 F3 F4 C3 C4 P3 P4 O1 O2 F7 F8 T7 T8 P7 P8 Fz Pz",
            label="{}",
            reference="Cz",
            passband_hz=(1, 45),
            mains_frequency=50,
            sample_rate=250,
            gain=1.5,
        ),
        Microphone(passband_hz=(200, 3400), tilt=0, noise_dbfs=-84, sample_rate=16_000),
        prevalence=0.25,
    ),
    HospitalSetup(
        Amplifier(
            channels="Fp2 F8 T4 T6 O2 F4 C4 P4 Fp1 F7 T3 T5 O1 F3 C3 P3 Fz Cz Pz",
            label="EEG {}-A1",
            reference="A1",
            passband_hz=(1.6, 30),
            mains_frequency=60,
            sample_rate=200,
            gain=1.2,
        ),
        Microphone(passband_hz=(80, 5500), tilt=-2, noise_dbfs=-80, sample_rate=22_050),
        prevalence=0.75,
    ),
)
