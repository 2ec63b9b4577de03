"""Tables, junction trees and fields."""
