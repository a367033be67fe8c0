"""The FPGA engine: its builds, its programs' format, and what runs them without a card."""
