"""Speed beside the limits of the machine and beside peers. docs/performance.md gives the method."""
