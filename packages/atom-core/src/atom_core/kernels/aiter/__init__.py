"""The AITER back end, for AMD's gfx942 and gfx950. It was written against AITER at commit e4048607a5."""
