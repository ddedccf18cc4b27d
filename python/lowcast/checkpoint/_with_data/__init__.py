"""The steps that `--data` adds to a conversion: to split the text, fit the blocks and measure."""
