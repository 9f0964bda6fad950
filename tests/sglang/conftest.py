import sys

from tests.support.models import outside

sys.path.append(str(outside.SITE))
