from ggplug.graph._dtypes import DType as DType
from ggplug.graph._operands import FileRange as FileRange
from ggplug.graph._operands import Weight as Weight
