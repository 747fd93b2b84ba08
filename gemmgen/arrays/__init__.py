"""The arrays that users pass, whatever their library, as addresses and layouts."""
