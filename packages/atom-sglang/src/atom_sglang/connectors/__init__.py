"""SGLang's own ways to move a cache's pages out of the process, on a CPU. Only a scheduler that uses one imports it."""
