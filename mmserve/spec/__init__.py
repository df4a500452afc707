"""Speculation: draft heads, n-gram lookup, draft trees and their shapes."""
