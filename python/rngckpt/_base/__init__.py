"""What every layer uses: errors, risks, serializing, patching, tested versions and atomic files."""
