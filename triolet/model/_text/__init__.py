"""Everything that a model knows about text: its tokenizer, template, call format and grammars."""
