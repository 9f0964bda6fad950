import sys

from tests import outside

sys.path.append(str(outside.SITE))
