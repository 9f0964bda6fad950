"""Guards SGLang's own API, so that no option, request or call is ignored or harms another request."""
