"""Arrow has several layouts for the same values, and its kernels know only some of them."""

import pyarrow as pa
import pyarrow.compute as pc

_PLAIN = {
    pa.string_view(): pa.large_string(),
    pa.binary_view(): pa.large_binary(),
    pa.bool8(): pa.bool_(),
}
_KNOWN_EXTENSIONS = ("arrow.uuid", "arrow.json")


def plain_type(arrow: pa.DataType) -> pa.DataType:
    """One whose rows can be taken and whose chunks can be joined."""
    if isinstance(arrow, pa.BaseExtensionType):
        if arrow.extension_name not in _KNOWN_EXTENSIONS:
            return _PLAIN[arrow] if arrow == pa.bool8() else plain_type(arrow.storage_type)
        return pa.json_(pa.large_string()) if arrow.storage_type == pa.string_view() else arrow
    if pa.types.is_run_end_encoded(arrow):
        return plain_type(arrow.value_type)
    if pa.types.is_dictionary(arrow):  # joined, the dictionaries may outgrow narrower indices
        return pa.dictionary(pa.int32(), plain_type(arrow.value_type))
    if pa.types.is_struct(arrow):
        return pa.struct(map(_plain_field, arrow))
    if pa.types.is_map(arrow):
        return pa.map_(_plain_field(arrow.key_field), _plain_field(arrow.item_field))
    if pa.types.is_fixed_size_list(arrow):
        return pa.list_(_plain_field(arrow.value_field), arrow.list_size)
    if pa.types.is_list(arrow):
        return pa.list_(_plain_field(arrow.value_field))
    if pa.types.is_large_list(arrow):
        return pa.large_list(_plain_field(arrow.value_field))
    return arrow if pa.types.is_nested(arrow) else _PLAIN.get(arrow, arrow)


def plain(array: pa.Array) -> pa.Array:
    """Of its `plain_type`."""
    if pa.types.is_run_end_encoded(array.type):
        array = pc.run_end_decode(array)
    wanted = plain_type(array.type)
    return array if wanted == array.type else array.cast(wanted)


def _plain_field(field: pa.Field) -> pa.Field:
    return field.with_type(plain_type(field.type))
