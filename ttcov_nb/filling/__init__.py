"""Fill the gaps of a record in space and time. Start at `filler`, on arrays, or at `result`, the public class."""
