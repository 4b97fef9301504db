"""Models and encoders in other programs' formats."""
