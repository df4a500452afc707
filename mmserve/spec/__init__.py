"""Speculation: draft heads, n-gram lookup, draft trees and the policy that sizes them."""
