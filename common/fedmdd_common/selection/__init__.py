"""Feature selection by krill wolf hybrid optimisation (Gaikwad and Venkatesan, 2024)."""
