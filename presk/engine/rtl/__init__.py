"""The engine as a circuit, in Amaranth. It needs the extra `rtl`."""
