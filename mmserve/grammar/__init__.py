"""Structured output: turns a JSON schema, a regex or tools into token masks, with xgrammar.

The front end validates a request (`constraint`), rewrites its schemas (`schema`), and compiles the
result in a subprocess (`compiler`). The engine loads the compiled grammar (`loader`), and keeps one
`Matcher` for each sequence.
"""
